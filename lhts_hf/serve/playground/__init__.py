"""The playground: a page that shows two samplers' replies side by side. The chat lives in the browser alone."""
