//! The collectives' arithmetic through the Rust API, on the fake driver and on a real GPU alike.

use half::{bf16, f16};
use putlane_api::{Buffer, Collectives, Element, Error, ErrorKind, MemoryKind, Operation, Reduction};

use crate::group::{PATIENCE, join};
use crate::process::{Setup, two_sided};
use crate::{assert_same, pattern};

const ELEMENTS: [Element; 10] = {
    use Element::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16]
};

/// One element of each rank, reduced as the manual says. `None` stands for any NaN.
pub fn reduce(Reduction { element, operation }: Reduction, operands: &[&[u8]]) -> Option<Vec<u8>> {
    macro_rules! integers {
        ($type:ty) => {{
            let all = operands.iter().map(|&bytes| <$type>::from_le_bytes(bytes.try_into().unwrap()));
            let sum = all.clone().fold(0, <$type>::wrapping_add);
            let result = match operation {
                Operation::Sum => sum,
                Operation::Average => sum / operands.len() as $type,
                Operation::Min => all.min().unwrap(),
                Operation::Max => all.max().unwrap(),
            };
            Some(result.to_le_bytes().into())
        }};
    }
    macro_rules! floats {
        ($type:ty, $wide:ty, $round:expr) => {{
            let all = operands
                .iter()
                .map(|&bytes| <$wide>::from(<$type>::from_le_bytes(bytes.try_into().unwrap())));
            let result = match operation {
                Operation::Sum => all.reduce(|sum, next| sum + next),
                Operation::Average => {
                    all.map(|next| next * (1.0 / operands.len() as $wide)).reduce(|sum, next| sum + next)
                }
                Operation::Min => all.reduce(<$wide>::min),
                Operation::Max => all.reduce(<$wide>::max),
            };
            result.filter(|result| !result.is_nan()).map(|result| $round(result).to_le_bytes().into())
        }};
    }
    match element {
        Element::I8 => integers!(i8),
        Element::U8 => integers!(u8),
        Element::I32 => integers!(i32),
        Element::U32 => integers!(u32),
        Element::I64 => integers!(i64),
        Element::U64 => integers!(u64),
        Element::F16 => floats!(f16, f32, f16::from_f32),
        Element::Bf16 => floats!(bf16, f32, bf16::from_f32),
        Element::F32 => floats!(f32, f32, f32::from),
        Element::F64 => floats!(f64, f64, f64::from),
    }
}

/// Every type with every operation.
pub fn reductions() -> impl Iterator<Item = Reduction> {
    let operations = [Operation::Sum, Operation::Average, Operation::Min, Operation::Max];
    ELEMENTS.into_iter().flat_map(move |element| operations.map(|operation| Reduction { element, operation }))
}

/// Asserts that `result` is the reduction of the inputs, element by element.
#[track_caller]
pub fn assert_reduced(reduction: Reduction, inputs: &[&[u8]], result: &[u8]) {
    let size = reduction.element.size() as usize;
    for (at, found) in (0..).step_by(size).zip(result.chunks(size)) {
        let operands = Vec::from_iter(inputs.iter().map(|input| &input[at..][..size]));
        let is_nan = || reduce(reduction, &[found]).is_none();
        let is_right = reduce(reduction, &operands).map_or_else(is_nan, |expected| expected == found);
        assert!(is_right, "{reduction:?} of {operands:x?} at byte {at} is not {found:x?}");
    }
}

fn on_gpu(bytes: &[u8]) -> Buffer {
    let mut buffer = Buffer::gpu(0, bytes.len()).unwrap();
    buffer.write(0, bytes).map(|()| buffer).unwrap()
}

fn bytes_of(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.size()];
    buffer.read(0, &mut bytes).map(|()| bytes).unwrap()
}

/// Random bits hold subnormals and NaNs, and their sums overflow.
pub fn the_safe_calls_give_exact_results(setup: &Setup, medium: MemoryKind, len: usize) {
    let report = two_sided(setup, setup, |side| {
        let group = join(&side);
        let (collectives, rank) = (Collectives::new(&group, 0, medium).unwrap(), group.rank());
        let inputs = [1, 2].map(|seed| pattern(seed, 2 * len));
        let (input, mut half) = (on_gpu(&inputs[rank]), Buffer::gpu(0, len).unwrap());
        assert_eq!(collectives.medium().unwrap(), medium);
        for reduction in reductions() {
            let mut buffer = on_gpu(&inputs[rank]);
            collectives.all_reduce(&mut buffer, reduction).unwrap();
            let whole = bytes_of(&buffer);
            assert_reduced(reduction, &[&inputs[0], &inputs[1]], &whole);
            // The other way round has the same bits, NaNs too, and the same on both ranks.
            collectives.reduce_scatter(&input, &mut half, reduction).unwrap();
            collectives.all_gather(&half, &mut buffer).unwrap();
            assert_same(&bytes_of(&buffer), &whole);
        }
        let mut buffer = on_gpu(&inputs[rank]);
        let refusals = [
            collectives.broadcast(&mut buffer, 2),
            collectives.all_gather(&input, &mut buffer),
            collectives.broadcast(&mut Buffer::host(8).unwrap(), 0),
        ];
        assert!(
            refusals
                .iter()
                .all(|refusal| refusal.as_ref().err().and_then(Error::kind) == Some(ErrorKind::Argument))
        );
        collectives.broadcast(&mut buffer, 1).unwrap();
        assert_same(&bytes_of(&buffer), &inputs[1]);
        collectives.close(PATIENCE).unwrap();
    });
    assert_eq!(
        report.collectives_lane(),
        Some(if medium == MemoryKind::Gpu { "cuda" } else { "shm" }),
        "{}",
        report.text
    );
}
