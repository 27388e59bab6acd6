"""What Client and AsyncClient decide about their calls, written once for both."""
