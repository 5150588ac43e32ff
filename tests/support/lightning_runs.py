"""A tiny model, trained by Lightning."""

import lightning
import torch


class Regressor(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1)
        )

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def fit(epochs, callbacks=(), **options):
    torch.manual_seed(0)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **quiet
    )
    trainer.fit(Regressor(5), torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4), **options)
    return trainer
