"""The agents, and the state machine that runs them."""
