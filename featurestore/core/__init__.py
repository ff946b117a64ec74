"""Values that every other part shares: the grid, recipes, schemas, bags, and who is who."""
