"""This package holds the classes and namespaces that a user of nvFuser's API sees."""
