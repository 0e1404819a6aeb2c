"""Anthropic Messages, served over OpenAI-style chat completions.

A request goes through `app` (key, route, limits), `request` (checked and translated) and `upstream`
(sent). Its answer comes back through `reply` (chunks become blocks) and `output` (blocks become
events, or one message). Nothing is kept between requests.
"""
