"""What the training libraries do differently while a user's script is run only to be checked.

Needed until Transformers has a dry-run mode (it has none in 4.57 to 5.27).
"""
