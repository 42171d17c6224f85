//! Sequences of different lengths, padded or end to end.

use burn::prelude::*;
use burn::tensor::{DType, module};
use burn_tile::ops;

use super::{CAUSAL, Options, assert_as_on_host, decomposed, noise};
use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, peak_bytes};
use crate::twin::{self, assert_agree, dtypes, flat};

/// One is empty, and one is longer than a tile.
const OFFSETS: [usize; 6] = [0, 3, 3, 143, 144, 161];
const TOKENS: usize = 161;

fn sequences() -> impl Iterator<Item = (usize, usize)> {
    OFFSETS.windows(2).map(|pair| (pair[0], pair[1] - pair[0]))
}

#[test]
fn sequences_end_to_end_attend_as_each_would_alone() {
    installed(FORCED, || {
        for (options, dtype) in [(Options::default(), DType::F16), (CAUSAL, DType::F32)] {
            let leaves = [4 * 8, 2 * 8, 2 * 16].map(|width| twin::noise(TOKENS * width, dtype, width as u64));
            let operands = |it: &[Tensor<1>]| {
                [(0, 4), (1, 2), (2, 2)].map(|(nth, heads)| it[nth].clone().reshape([TOKENS as i32, heads, -1]))
            };
            let packed = |it: &[Tensor<1>]| {
                let [query, key, value] = operands(it);
                flat(ops::varlen_attention(query, key, value, &OFFSETS, options).unwrap())
            };
            let apart = |it: &[Tensor<1>]| {
                let alone = |(start, length)| {
                    let own = operands(it).map(|it| it.narrow(0, start, length).swap_dims(0, 1).unsqueeze());
                    flat(decomposed(own, None, None, options).swap_dims(1, 2))
                };
                Tensor::cat(sequences().filter(|it| it.1 > 0).map(alone).collect(), 0)
            };
            assert_agree("end to end", &leaves, dtype, &packed, &apart);
            assert_close_on_host(&leaves, &packed, &apart);
        }
        assert_eq!(["attention", "attention-key-gradients"].map(calls_on_tiles), [2, 2]);
    });
}

/// On a device with no tile kernels, `ours` is made of Burn's operations.
fn assert_close_on_host(leaves: &[Host<1>], ours: twin::Function<'_>, stock: twin::Function<'_>) {
    let [actual, expected] = [ours, stock].map(|it| twin::evaluate(it, leaves, DType::F64, &Device::flex().autodiff()));
    twin::assert_close("on the host", &actual, &expected, DType::F32);
}

#[test]
fn a_sequence_is_untouched_by_nan_in_its_neighbours() {
    installed(FORCED, || {
        let x = Host::from_fn([7, 1, 4], |at| if (2..5).contains(&(at / 4)) { 1.0 } else { f64::NAN });
        let leaf = x.upload().autodiff().require_grad();
        let y =
            ops::varlen_attention(leaf.clone(), leaf.clone(), leaf.clone(), &[0, 2, 5, 7], Options::default()).unwrap();
        x.assert_near(y.clone(), 1e-6);
        x.assert_near(leaf.grad(&y.backward()).unwrap(), 1e-3);
        assert_eq!(calls_on_tiles("attention"), 1);
    });
}

#[test]
fn one_long_sequence_among_many_takes_memory_by_its_tokens() {
    installed(FORCED, || {
        let offsets: Vec<usize> = [0].into_iter().chain(500..=4500).collect();
        // These are exact in tf32.
        let value = Host::from_fn([4500, 1, 4], |at| ((at / 4).max(499) % 1000) as f64);
        let [zeros, uploaded] = [value.map(|_, _| 0.0).upload(), value.upload()];
        let (output, bytes) = peak_bytes(|| ops::varlen_attention(zeros.clone(), zeros, uploaded, &offsets, CAUSAL));
        value.assert_near(output.unwrap(), 0.5);
        // As one padded batch, the rows' statistics alone would take 16 MB.
        assert!(bytes < 1 << 20 && calls_on_tiles("attention") == 2, "{bytes} bytes");
        let (means, bytes) = peak_bytes(|| ops::varlen_mean(value.upload().squeeze_dim(1), &offsets));
        Host::from_fn([4001, 4], |at| ((499 + at / 4) % 1000) as f64).assert_near(means.unwrap(), 1e-3);
        assert!(bytes < 1 << 20, "{bytes} bytes");
    });
}

#[test]
fn wrong_offsets_are_named() {
    let x = Tensor::<3>::ones([4, 1, 2], &Device::flex());
    for (offsets, cause) in [
        (&[0, 3, 2, 4][..], "fall from 3 to 2"),
        (&[1, 4], "from 1 to 4"),
        (&[0, 5], "the 4 tokens"),
        (&[], "no offsets"),
    ] {
        let attended = ops::varlen_attention(x.clone(), x.clone(), x.clone(), offsets, CAUSAL).map(drop);
        for error in [attended, ops::varlen_mean(x.clone().squeeze_dim(1), offsets).map(drop)] {
            assert!(error.as_ref().unwrap_err().to_string().contains(cause), "{error:?}");
        }
    }
}

/// Keys are hidden at the end, at the start, in the middle, everywhere and nowhere.
fn padding(device: &Device) -> Tensor<4, Bool> {
    let hidden = [20..600, 0..530, 100..400, 0..600, 0..0];
    Tensor::from_data(
        TensorData::new(hidden.iter().flat_map(|it| (0..600).map(|key| it.contains(&key))).collect(), [5, 1, 1, 600]),
        device,
    )
}

#[test]
fn padding_anywhere_gives_burns_values_and_gradients() {
    let body = || {
        let leaves = [5 * 3 * 8, 5 * 600 * 8].map(|len| twin::noise(len, DType::F32, len as u64));
        let attend = |it: &[Tensor<1>], is_ours: bool| {
            let [query, key] = [0, 1].map(|nth| it[nth].clone().reshape([5, 1, -1, 8]));
            let mask = Some(padding(&key.device()));
            flat(match is_ours {
                true => ops::attention(query, key.clone(), key, mask, None, Options::default()),
                false => decomposed([query, key.clone(), key], mask, None, Options::default()),
            })
        };
        assert_agree("padded", &leaves, DType::F32, &|it| attend(it, true), &|it| attend(it, false));
        // A finite fill leaves a row that is all padding uniform over its keys.
        assert_as_on_host(|device| {
            let (query, key) = (noise([5, 1, 3, 8], 1, device), noise([5, 1, 600, 8], 2, device));
            let scores = query.matmul(key.clone().transpose()).mask_fill(padding(device), -1e4);
            burn::tensor::activation::softmax(scores, 3).matmul(key)
        });
        assert_eq!(calls_on_tiles("attention"), 2);
    };
    installed(FORCED, body);
}

#[test]
fn the_drop_in_never_reads_a_step_that_padding_hides() {
    installed(FORCED, || {
        let device = Device::default();
        let value = Host::from_fn([1, 1, 600, 8], |at| if at / 8 < 512 { 2.0 } else { f64::NAN }).upload();
        let (query, key, mask) =
            (noise([1, 1, 3, 8], 1, &device), noise([1, 1, 600, 8], 2, &device), padding(&device).narrow(0, 0, 1));
        let output = module::attention(query, key, value, Some(mask), None, Options::default());
        Host::from_fn([1, 1, 3, 8], |_| 2.0).assert_near(output, 1e-2);
        assert_eq!(calls_on_tiles("attention"), 1);
    });
}

#[test]
fn means_leave_out_padding_and_sum_in_f32() {
    installed(FORCED, || {
        for dtype in dtypes() {
            let rows = |it: &[Tensor<1>]| it[0].clone().reshape([TOKENS, 12]);
            let apart = |it: &[Tensor<1>]| {
                let alone = |(start, length)| {
                    if length == 0 { rows(it).sum_dim(0) * 0.0 } else { rows(it).narrow(0, start, length).mean_dim(0) }
                };
                flat(Tensor::cat(sequences().map(alone).collect(), 0))
            };
            let (leaves, packed) = ([twin::noise(TOKENS * 12, dtype, 1)], |it: &[Tensor<1>]| {
                flat(ops::varlen_mean(rows(it), &OFFSETS).unwrap())
            });
            assert_agree("end to end", &leaves, dtype, &packed, &apart);
            assert_close_on_host(&leaves, &packed, &apart);
        }
        let x = Host::from_fn([1, 5000, 2], |at| if at / 2 % 2 == 0 { 60_000.0 } else { f64::NAN })
            .upload_as(DType::F16, &Device::default());
        let is_padding = x.clone().narrow(2, 0, 1).squeeze_dim(2).is_nan();
        Host::from_fn([1, 2], |_| 60_000.0).assert_is(ops::masked_mean(x, is_padding).unwrap());
        assert_eq!(calls_on_tiles("masked-mean"), dtypes().len() + 1);
    });
}
