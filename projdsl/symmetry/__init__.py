"""Group actions on configurations, and the sectors that they define."""
