"""Least squares under a penalty on absolute sizes, or within bounds."""
