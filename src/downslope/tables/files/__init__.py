"""Files as Tables: `formats` opens one, `several` joins them, and `layout` finds the table in one that was typed."""
