from ..common.data.usis10k import use_usis10k
from ..uiis.mask_rcnn_vit_uwa_b_3x import dataloader, lr_multiplier, model, optimizer, train

use_usis10k(dataloader)
