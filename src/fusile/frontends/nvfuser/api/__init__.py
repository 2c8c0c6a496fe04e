"""The classes and namespaces that a user of nvFuser's API sees."""
