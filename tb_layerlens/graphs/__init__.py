"""Layer graphs and op graphs: stored, read, and arranged into diagrams that can be drawn."""
