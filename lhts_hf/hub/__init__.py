"""What surrounds a saved model: its card, its tokenizer, its folder and its repository on the Hub."""
