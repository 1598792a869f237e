//! The source tree itself: its layers, its generated files, and its fuzz targets.

mod docs;
mod fuzz;
mod generated;
mod layers;
