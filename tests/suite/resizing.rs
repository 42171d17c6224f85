//! The gradient of bilinear and bicubic resizing, which Burn's GPU backends lack.

use burn::backend::Dispatch;
use burn::backend::ops::ModuleOps;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::module::interpolate;
use burn::tensor::ops::InterpolateMode::{Bicubic, Bilinear};
use burn::tensor::ops::InterpolateOptions;

use crate::process::installed;
use crate::reference::Host;
use crate::support::launches;
use crate::twin::{assert_agree, assert_close, dtypes, flat};

fn gradient(image: Tensor<4>, upstream: Tensor<4>, options: &InterpolateOptions) -> Tensor<4> {
    let [.., height, width] = upstream.dims();
    let [image, upstream] = [image, upstream].map(Tensor::into_dispatch);
    Tensor::from_dispatch(Dispatch::interpolate_backward(image, upstream, [height, width], options.clone()))
}

#[test]
fn it_is_the_cpu_backends_at_any_scale() {
    installed(&[], || {
        let sizes = [([4, 5], [8, 10]), ([9, 16], [4, 3]), ([1, 7], [5, 1]), ([2, 3], [37, 3]), ([1, 5003], [1, 1777])];
        for (mode, aligns_corners) in [(Bilinear, false), (Bilinear, true), (Bicubic, false), (Bicubic, true)] {
            let options = InterpolateOptions::new(mode).with_align_corners(aligns_corners);
            for (nth, ([rows, columns], [height, width])) in sizes.into_iter().enumerate() {
                let dtype = dtypes()[nth % dtypes().len()];
                let upstream = Host::noise([2, height, width, 3], dtype, 1);
                let [ours, expected] =
                    [(dtype, Device::default()), (DType::F64, Device::flex())].map(|(dtype, device)| {
                        let upstream = upstream.upload_as(dtype, &device).permute([0, 3, 1, 2]);
                        let image = Tensor::zeros([2, 3, rows, columns], (&device, dtype));
                        let (result, kernels) = launches(|| gradient(image, upstream, &options));
                        assert!(
                            dtype == DType::F64 || kernels.iter().any(|it| it.contains("gather_resized")),
                            "{kernels:?}"
                        );
                        [Host::read(flat(result))]
                    });
                assert_close(&format!("{options:?} from {rows}x{columns}"), &ours, &expected, dtype);
            }
        }
    });
}

#[test]
fn autodiff_reaches_it_and_a_nan_stays_among_its_neighbours() {
    installed(&[], || {
        let options = InterpolateOptions::new(Bilinear).with_align_corners(false);
        let doubled = |it: &[Tensor<1>]| {
            flat(interpolate(it[0].clone().reshape([1, 2, 4, 3]), options.clone().with_output_size([8, 6])))
        };
        assert_agree("doubled", &[Host::noise([24], DType::F32, 1)], DType::F32, &doubled, &doubled);

        let upstream = Host::from_fn([1, 1, 1, 12], |at| if at == 4 { f64::NAN } else { 1.0 }).upload();
        let result = gradient(Tensor::zeros([1, 1, 1, 6], &Device::default()), upstream, &options);
        Host::from_fn([1, 1, 1, 6], |at| if (1..3).contains(&at) { f64::NAN } else { 2.0 }).assert_near(result, 1e-6);
    });
}
