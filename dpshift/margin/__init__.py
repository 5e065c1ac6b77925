"""The adaptive-margin classifier of Wang, Zhu and Wang."""
