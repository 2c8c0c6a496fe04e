"""This package records a user's calls as data, which can be printed, compared and translated again."""
