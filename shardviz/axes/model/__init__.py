"""Meshes, shardings, rules and reshards as frozen values."""
