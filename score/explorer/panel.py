"""The explorer's JupyterLab widget."""

import html
import io
from typing import Any

import ipywidgets as widgets
from PIL import Image

from score.errors import ScoreError
from score.explorer.retrieval import Explorer


class DependentDropdown(widgets.Dropdown):
    """A dropdown whose options the kernel replaces, possibly while a selection among the previous ones is in transit.

    A plain dropdown rejects such an `index` if it is out of range. The browser keeps it, and shows a blank box.
    """

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """Apply a message from the browser. Replace an invalid `index` by the current one, and send that back."""
        if "index" not in sync_data or sync_data["index"] in range(len(self.options)):
            super().set_state(sync_data)
        else:
            super().set_state(sync_data | {"index": self.index})
            self.send_state("index")


class ExplorerPanel:
    """The explorer's controls and images in JupyterLab.

    Attributes:
        explorer: Draws the images.
        layout: The root widget.
    """

    def __init__(self, explorer: Explorer) -> None:
        self.explorer = explorer
        self.is_redrawing = False
        run_names = list(explorer.runs)
        evaluators = explorer.evaluators.values()
        stage_numbers = sorted({number for evaluator in evaluators for number in evaluator.stage_directories})

        self.run_dropdown = widgets.Dropdown(options=run_names, description="Run")
        self.other_run_dropdown = widgets.Dropdown(options=run_names, value=run_names[-1], description="Beside")
        self.stage_dropdown = widgets.Dropdown(options=stage_numbers, value=stage_numbers[-1], description="Stage")
        self.dataset_dropdown = widgets.Dropdown(options=list(explorer.tests), description="Dataset")
        self.protocol_dropdown = DependentDropdown(description="Protocol")
        self.query_slider = widgets.IntSlider(description="Query", continuous_update=False)
        self.identity_slider = widgets.IntSlider(description="Person", continuous_update=False)
        self.rankings_image = widgets.Image()
        self.saliency_image = widgets.Image()
        self.subprototypes_image = widgets.Image()
        self.status_label = widgets.HTML()

        model_controls = [self.run_dropdown, self.other_run_dropdown, self.stage_dropdown]
        query_controls = [self.dataset_dropdown, self.protocol_dropdown, self.query_slider]
        for control in (*model_controls, *query_controls, self.identity_slider):
            control.observe(self.redraw, "value")
        self.redraw()
        self.layout = widgets.VBox(
            [
                widgets.HBox(model_controls),
                widgets.HBox(query_controls),
                widgets.Box([self.rankings_image, self.saliency_image]),
                widgets.HBox([self.identity_slider, self.status_label]),
                widgets.Box([self.subprototypes_image]),
            ]
        )

    def redraw(self, _change: object = None) -> None:
        """Update the images. One that cannot be drawn is blanked and the reason shown, so that it is never stale."""
        if self.is_redrawing:  # changing a control's options triggers this callback again
            return
        self.is_redrawing = True
        error_messages = []
        views = [
            (self.rankings_image, self.draw_rankings),
            (self.saliency_image, self.draw_saliency),
            (self.subprototypes_image, self.draw_subprototypes),
        ]
        try:
            for image_widget, draw_image in views:
                try:
                    image_widget.value = encode_png(draw_image())
                except ScoreError as error:
                    image_widget.value = encode_png(Image.new("RGB", (1, 1), "white"))
                    error_messages.append(str(error))
            status = " ".join(dict.fromkeys(error_messages)) or f"{self.run_dropdown.value}: images by subprototype"
            self.status_label.value = html.escape(status)
        finally:
            self.is_redrawing = False

    def select_query(self) -> tuple[str, str, int]:
        """Fit the protocol and query controls to the selected dataset, and return the dataset, protocol and query."""
        dataset_name = self.dataset_dropdown.value
        protocols = self.explorer.tests[dataset_name].dataset.protocols
        if self.protocol_dropdown.options != protocols:
            self.protocol_dropdown.options = protocols
            self.protocol_dropdown.value = protocols[0]
        protocol = self.protocol_dropdown.value
        query_indices = self.explorer.list_valid_queries(dataset_name, protocol)
        self.query_slider.max = len(query_indices) - 1
        return dataset_name, protocol, query_indices[self.query_slider.value]

    def draw_rankings(self) -> Image.Image:
        """Draw both runs' top matches."""
        run_names = [self.run_dropdown.value, self.other_run_dropdown.value]
        return self.explorer.draw_rankings(self.stage_dropdown.value, *self.select_query(), run_names)

    def draw_saliency(self) -> Image.Image:
        """Draw both runs' Grad-CAM of the query."""
        dataset_name, protocol, query_index = self.select_query()
        run_names = [self.run_dropdown.value, self.other_run_dropdown.value]
        return self.explorer.draw_saliency(self.stage_dropdown.value, dataset_name, protocol, [query_index], run_names)

    def draw_subprototypes(self) -> Image.Image:
        """Fit the identity control to the selected dataset, and draw that identity's subprototypes."""
        run_name, dataset_name = self.run_dropdown.value, self.dataset_dropdown.value
        _, split = self.explorer.find_training_split(run_name, dataset_name)
        self.identity_slider.max = int(split.table.person.max())
        image = self.explorer.draw_subprototypes(run_name, dataset_name, self.identity_slider.value)
        if not image:
            raise ScoreError(f"The run {run_name} has no subprototypes. Select a run of SCORE to see them.")
        return image


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()
