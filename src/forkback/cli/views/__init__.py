"""How steps, graphs and running agents are drawn."""
