"""Facts that rules of several families judge."""
