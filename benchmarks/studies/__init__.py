"""Scripts that each answer one question, such as how compile time grows with the graph."""
