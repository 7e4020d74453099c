"""What each release promised: its callers go on working, and its data opens."""
