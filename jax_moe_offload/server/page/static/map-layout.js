// Where each expert lies on the map. A layer is a band of rows, which its experts fill column by column.

const LARGEST_CELL = 26; // CSS pixels
const MOST_FOLDS = 8;

export class MapLayout {
  // A layer gets as many rows as make the cells largest within these CSS pixels.
  constructor(layers, experts, width, height) {
    const foldings = Array.from({ length: MOST_FOLDS }, (_, index) => {
      const [folds, columns] = [index + 1, Math.ceil(experts / (index + 1))];
      const rows = layers * folds;
      return { folds, columns, rows, side: Math.min(width / columns, height / rows, LARGEST_CELL) * devicePixelRatio };
    });
    const best = foldings.reduce((simpler, one) => (one.side > simpler.side * 1.15 ? one : simpler));
    Object.assign(this, best, { layers, experts });
    this.width = Math.floor(width * devicePixelRatio);
    this.height = Math.max(Math.round(this.side), 1) * this.rows;
    this.cellOf = new Int32Array(layers * experts); // for each expert, as row * columns + column
    this.expertIn = new Int32Array(this.rows * this.columns).fill(-1);
    this.order(() => 0);
  }

  // Within each layer, the highest key comes first.
  order(key) {
    const { experts, folds, columns } = this;
    for (let layer = 0; layer < this.layers; layer++) {
      const ids = Array.from({ length: experts }, (_, id) => layer * experts + id).sort((a, b) => key(b) - key(a));
      for (const [rank, id] of ids.entries()) {
        this.cellOf[id] = (layer * folds + (rank % folds)) * columns + Math.floor(rank / folds);
        this.expertIn[this.cellOf[id]] = id;
      }
    }
  }

  // The id of the expert in a cell, or null.
  expertAt(row, column) {
    const id = column >= 0 && column < this.columns ? this.expertIn[row * this.columns + column] : -1;
    return id >= 0 ? id : null;
  }

  rowAndColumn(id) {
    return [Math.floor(this.cellOf[id] / this.columns), this.cellOf[id] % this.columns];
  }

  box(id) {
    const [row, column] = this.rowAndColumn(id);
    const edge = (index) => Math.round((index * this.width) / this.columns);
    const height = this.height / this.rows;
    return [edge(column), row * height, edge(column + 1) - edge(column), height];
  }

  // The cells' outlines. A frame is one pixel for each expert, scaled up and cut to these.
  mask(isPresent) {
    const mask = new OffscreenCanvas(this.width, this.height);
    const context = mask.getContext("2d");
    const gap = this.side < 4 ? 0 : Math.round(this.side / 7);
    for (let id = 0; id < this.cellOf.length; id++) {
      const [x, y, width, height] = this.box(id);
      const endsBand = this.folds > 1 && height > 1 && (this.rowAndColumn(id)[0] + 1) % this.folds === 0;
      context.beginPath();
      context.roundRect(x, y, width - gap, height - gap - (endsBand ? 1 : 0), gap * 1.2);
      if (isPresent(id)) context.fill();
    }
    return mask;
  }
}
