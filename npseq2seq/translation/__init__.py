"""From sentences to ids and back: text, corpora, training, model files and scores."""
