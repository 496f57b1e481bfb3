"""What users get back: reports, and what their failures have in common."""
