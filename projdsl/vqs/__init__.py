"""Projected NetKet and neuraLQX states, their estimators, and the transfer of variables between them."""
