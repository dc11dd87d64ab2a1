"""Knowledge bases: folders of documents that are indexed in the background, and searched by agents."""
