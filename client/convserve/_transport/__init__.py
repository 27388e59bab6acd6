"""The routing, retry and streaming logic that Client and AsyncClient share."""
