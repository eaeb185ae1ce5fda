"""Using a trained model: prediction, drawing, export, reports and the demo page."""
