//! A user's program, which `check-adoption.sh` builds outside the checkout.

use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::Distribution;

fn main() -> Result<(), burn_tile::Error> {
    burn_tile::install()?;

    let device = Device::default().autodiff();
    let inputs = Tensor::<2>::random([4096, 8], Distribution::Normal(0.0, 1.0), &device);
    let targets = inputs.clone() * 2.0 + 1.0;
    let (mut model, mut optimizer) = (LinearConfig::new(8, 8).init(&device), SgdConfig::new().init());
    let mut losses = Vec::new();
    for _ in 0..20 {
        let loss = (model.forward(inputs.clone()) - targets.clone()).square().mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(2.0, model, gradients);
        losses.push(loss.into_scalar::<f32>());
    }

    let report = burn_tile::report();
    println!("the loss fell from {} to {}\n{report}", losses[0], losses[19]);
    assert!(losses[19] < 1e-3 * losses[0] && report.tile_launches() >= 40);
    Ok(())
}
