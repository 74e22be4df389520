# The one list of exports: type checkers read it, and so does `__init__.py`.
from . import replay as replay
from .agents.explorers import CarRacingAgent as CarRacingAgent
from .agents.explorers import MoveNPushAgent as MoveNPushAgent
from .agents.explorers import create_generating_agent as create_generating_agent
from .api.exchange import export_keras as export_keras
from .api.exchange import export_minari as export_minari
from .api.exchange import export_onnx as export_onnx
from .api.exchange import import_data as import_data
from .api.suites import bench as bench
from .api.training import convert as convert
from .api.training import reanalyse as reanalyse
from .api.training import record as record
from .api.training import run as run
from .api.training import train_ac as train_ac
from .api.training import train_alphazero as train_alphazero
from .api.training import train_c51 as train_c51
from .api.training import train_es as train_es
from .api.training import train_mem as train_mem
from .api.training import train_muzero as train_muzero
from .api.training import train_vae as train_vae
from .api.using import compare as compare
from .api.using import dream as dream
from .api.using import evaluate as evaluate
from .api.using import init as init
from .api.using import play_game as play_game
from .api.using import predict as predict
from .api.using import report as report
from .config.loading import load_config as load_config
from .config.schema import Config as Config
from .errors import WorldModelsError as WorldModelsError
from .models.controller import Controller as Controller
from .models.memory import Memory as Memory
from .models.memory import Mixture as Mixture
from .models.memory import Prediction as Prediction
from .models.vision import Vision as Vision
from .plots.memory import MemoryVisualization as MemoryVisualization
from .runs.latents import convert_data_with_vae as convert_data_with_vae
from .runs.loading import load_agent as load_agent
from .runs.loading import load_model as load_model
from .stages.drop import drop as drop
from .stages.info import info as info
from .store.batches import HDF5DataGenerator as HDF5DataGenerator
from .store.transitions import StoreTransitions as StoreTransitions

__all__: list[str]
__version__: str
