"""What every stored file shares: safe writing, locks, versions and the same-run check."""
