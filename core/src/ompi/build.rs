//! What can be done for a build of Open MPI.

/// What a loaded Open MPI shows of itself.
#[derive(Clone, Copy, Debug)]
pub struct Build<'a> {
    /// From `MPI_Get_library_version`.
    pub banner: &'a str,
    /// Whether it was configured with CUDA.
    pub with_cuda: bool,
    /// Whether its datatype engine takes a table of GPU functions, as up to 4.1.
    pub takes_table: bool,
    /// Whether it has the accelerator framework, as from 5.0.
    pub has_accelerators: bool,
    /// Whether its convertor has the size of the layout that we know. A debug build's is larger.
    pub convertor_fits: bool,
}

/// How a build comes to know GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CudaMode {
    /// Give its datatype engine our table.
    Table,
    /// Let its own CUDA accelerator be selected.
    Accelerator,
}

impl CudaMode {
    /// As the statistics show it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Accelerator => "accelerator",
        }
    }
}

impl Build<'_> {
    /// How it can be made to know GPU memory, if it can.
    pub fn mode(&self) -> Option<CudaMode> {
        match self {
            Self { with_cuda: true, takes_table: true, .. } => Some(CudaMode::Table),
            Self { with_cuda: true, has_accelerators: true, .. } => Some(CudaMode::Accelerator),
            _ => None,
        }
    }

    /// The product and its release, such as `Open MPI v4.1.6`.
    pub fn name(&self) -> &str {
        self.banner.split([',', '\n']).next().unwrap_or_default()
    }

    /// Whether its convertor and datatype may be read and written. Other series differ in the same space.
    pub fn has_known_layout(&self) -> bool {
        self.convertor_fits && self.is_known_series()
    }

    /// Whether its calls have the parameters, the status and the constants that staging relies on.
    pub fn allows_staging(&self) -> bool {
        self.banner.strip_prefix("Open MPI v").is_some_and(release_allows_staging)
    }

    /// Whether it is of a series whose internals we know, if only in a build without debugging.
    pub fn is_known_series(&self) -> bool {
        ["Open MPI v4.1.", "Open MPI v5.0."].into_iter().any(|series| self.banner.starts_with(series))
    }
}

/// Whether the calls of a release of Open MPI, such as `4.1.6`, can be given host copies.
pub fn release_allows_staging(release: &str) -> bool {
    release.starts_with("4.") || release.starts_with("5.")
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOUR: Build = Build {
        banner: "Open MPI v4.1.6, package: Open MPI Distribution, ident: 4.1.6",
        with_cuda: true,
        takes_table: true,
        has_accelerators: false,
        convertor_fits: true,
    };

    #[test]
    fn the_mode_follows_from_what_the_build_has() {
        let five = Build { takes_table: false, has_accelerators: true, ..FOUR };
        assert_eq!([FOUR.mode(), five.mode()], [Some(CudaMode::Table), Some(CudaMode::Accelerator)]);
        assert!(Build { with_cuda: false, ..five }.mode().is_none());
        assert!(Build { takes_table: false, ..FOUR }.mode().is_none());
        assert_eq!(FOUR.name(), "Open MPI v4.1.6");
    }

    #[test]
    fn staging_needs_a_known_major_release_and_no_cuda() {
        let allows = |banner| Build { banner, with_cuda: false, ..FOUR }.allows_staging();
        assert_eq!(["Open MPI v4.0.3, package", "Open MPI v5.0.7"].map(allows), [true; 2]);
        assert_eq!(["Open MPI v3.1.6", "Open MPI v6.0.0", "MPICH Version: 4.2"].map(allows), [false; 3]);
    }

    #[test]
    fn only_two_series_have_a_known_layout() {
        let is_known = |banner| Build { banner, ..FOUR }.has_known_layout();
        assert_eq!(["Open MPI v4.1.9a1, package", "Open MPI v5.0.11"].map(is_known), [true; 2]);
        assert_eq!(["Open MPI v4.0.7", "Open MPI v4.10.0", "Open MPI v6.0.0", ""].map(is_known), [false; 4]);
        assert!(!Build { convertor_fits: false, ..FOUR }.has_known_layout());
    }
}
