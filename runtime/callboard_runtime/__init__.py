"""callboard's synchronous half: scheduling, models, back ends and text. Private to users."""
