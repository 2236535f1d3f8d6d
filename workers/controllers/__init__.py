"""The bundled controllers. They import only the public API."""
