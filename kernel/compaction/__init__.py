"""The overflow monitor and the compactor: the children that carry out what the planner decides."""
