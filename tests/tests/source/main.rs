//! The source tree itself: its layers, its generated files, and its fuzz targets.

mod fuzz;
mod generated;
mod layers;
