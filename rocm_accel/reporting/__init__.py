"""What ran and why: the reasons, the report's data, its text, and gathering it from processes."""
