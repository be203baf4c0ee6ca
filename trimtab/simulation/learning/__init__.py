"""A small policy that really learns, for simulations that must not be scored by the planner's own formula."""
