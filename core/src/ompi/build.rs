//! What can be done for a build of Open MPI.

use crate::gpu::runs::Bounds;
use crate::memory::region::Span;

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
pub enum Cure {
    /// Give its datatype engine our table.
    Table,
    /// Let its own CUDA accelerator be selected.
    Accelerator,
}

impl Cure {
    /// As the statistics show it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Accelerator => "accelerator",
        }
    }
}

impl Build<'_> {
    /// The cure, or the reason why there is none.
    pub fn cure(&self) -> Result<Cure, &'static str> {
        match self {
            Self { with_cuda: false, .. } => Err("it was built without CUDA support"),
            Self { takes_table: true, .. } => Ok(Cure::Table),
            Self { has_accelerators: true, .. } => Ok(Cure::Accelerator),
            _ => Err("it has neither a table of CUDA functions nor accelerator components"),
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

/// The same as [`Build::allows_staging`] for a release of Open MPI, such as `4.1.6`.
pub fn release_allows_staging(release: &str) -> bool {
    release.starts_with("4.") || release.starts_with("5.")
}

/// The memory that one rank gives to a blocking reduction.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    /// One item of its datatype.
    pub item: Bounds,
    /// The items of its result.
    pub count: usize,
    /// How many times as many its input has: the ranks of a reduce-scatter, and otherwise 1.
    pub shares: usize,
    /// Whether the input lies in the result's buffer.
    pub is_in_place: bool,
}

impl Reduction {
    /// Whether Open MPI's `cuda` collective component may copy too little, or the wrong bytes, to the host. It copies
    /// from the buffer's address wherever the items start, and takes a reduce-scatter's input to be the result's span
    /// times the ranks, or in place that span alone.
    pub fn is_copied_wrongly(&self) -> bool {
        let Bounds { first, len, extent } = self.item;
        let is_dense = i64::try_from(len) == Ok(extent);
        let scatter_is_cut = self.shares > 1 && (self.is_in_place || !is_dense);
        self.count > 0 && len > 0 && (first != 0 || extent < 0 || scatter_is_cut)
    }

    /// Where the input lies in a buffer at `base`.
    pub fn input(&self, base: u64) -> Span {
        self.item.span(base, self.count * self.shares)
    }

    /// Where the result lies in a buffer at `base`.
    pub fn result(&self, base: u64) -> Span {
        self.item.span(base, self.count)
    }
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
    fn the_cure_follows_from_what_the_build_has() {
        let five = Build { takes_table: false, has_accelerators: true, ..FOUR };
        assert_eq!([FOUR.cure(), five.cure()], [Ok(Cure::Table), Ok(Cure::Accelerator)]);
        assert!(Build { with_cuda: false, ..five }.cure().is_err());
        assert!(Build { takes_table: false, ..FOUR }.cure().is_err());
        assert_eq!(FOUR.name(), "Open MPI v4.1.6");
    }

    #[test]
    fn plain_reductions_are_left_to_open_mpi() {
        let is_ours = |(first, len, extent), shares, is_in_place| {
            Reduction { item: Bounds { first, len, extent }, count: 10, shares, is_in_place }
                .is_copied_wrongly()
        };
        let (int, padded, displaced) = ((0, 4, 4), (0, 12, 16), (8, 4, 4));
        assert!(!is_ours(int, 1, true) && !is_ours(int, 96, false) && !is_ours(padded, 1, false));
        assert!(is_ours(int, 2, true) && is_ours(padded, 2, false) && is_ours(displaced, 1, false));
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
