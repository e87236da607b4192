from boxsieve.configs.stock_models import STOCK_PARAMETERS, main, stock_configs

__all__ = ["STOCK_PARAMETERS", "stock_configs"]

if __name__ == "__main__":
    main()
