"""What all rules share: findings, the report, settings, the form of a rule, and common facts. Imports no torch."""
