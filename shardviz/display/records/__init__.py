"""What a view is made of: small immutable records that hold no HTML or plotly."""
