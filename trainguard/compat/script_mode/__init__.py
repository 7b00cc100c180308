"""What the training libraries do differently while a user's script is run only to be checked.

All of it goes when Transformers has a dry run of its own (it has none in 4.57 to 5.27).
"""
