"""What model requests cost: the meter that writes the ledger, budgets, and reports."""
