"""Images, PDFs and text files in prompts and tool results, and the citations that come back."""
