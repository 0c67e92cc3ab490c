"""What runs in the browser. The live view and the offline page share `canvas.js`."""
