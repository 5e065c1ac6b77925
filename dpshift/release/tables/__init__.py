"""From a raw table to features, with no look at the rows that the budget has not paid for."""
