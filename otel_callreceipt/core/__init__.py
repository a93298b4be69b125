"""Events, policy and the five gates: everything that decides what a receipt says."""
