"""One a file. Each turns Rows into an Estimate."""
