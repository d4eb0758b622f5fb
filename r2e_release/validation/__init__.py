"""Arms, verdicts and audits."""
