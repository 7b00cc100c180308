"""What will fail hours from now: saving, evaluating, resuming and ending."""
