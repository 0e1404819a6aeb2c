"""Anthropic Messages, served over OpenAI-style chat completions.

A request goes through `app` (key, route, limits), `request` (checked and translated), `relay`
(fitted to a model, and to its fallbacks) and `upstream` (sent). Its answer comes back through
`reply` (chunks become blocks) and `output` (blocks become events, or one message). Nothing of a
conversation is needed from one request to the next.
"""
